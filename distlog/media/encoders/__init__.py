"""From arrays on the host to files. Nothing here knows of tensors, devices or threads."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
