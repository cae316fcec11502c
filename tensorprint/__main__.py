"""`python -m tensorprint`."""

import sys

from tensorprint.cli.main import main

sys.exit(main())
