"""What do we tell the user?"""
