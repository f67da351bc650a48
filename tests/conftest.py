from support.pack import import_pack

import_pack()
