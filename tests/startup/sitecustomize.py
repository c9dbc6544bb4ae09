"""A Python that a test starts runs this first, if it inherits conftest.py's path.

It looks for garbage less often. Importing PyTorch makes some 300,000 objects, and the
usual rate goes through them again and again, for a seventh of the time. Nor does it
take them apart at the end, which costs almost a second.
"""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
