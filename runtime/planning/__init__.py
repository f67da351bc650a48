"""Does this call run compiled or in eager, descend into its parts, or wait for a build?"""
