"""`make test` puts this folder on the path of each of the many processes that it starts.

A third of the time that they spend on importing torch and the model libraries goes to searching
those modules for garbage, as they load and again at exit. Young objects are collected as usual.
"""

import atexit
import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
