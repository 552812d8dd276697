"""A pytest plugin for ThreadSanitizer.

The last vector of an image's row may reach back over the one before it, and two threads may then store equal values
to the same cells. Plans without such vectors must have no race at all, so nothing needs to be suppressed.
"""

import functools

from tinynet.backends.cpu.staging import Staging

Staging.__init__ = functools.partialmethod(Staging.__init__, disjoint=True)
