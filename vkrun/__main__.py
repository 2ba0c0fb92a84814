import sys

from vkrun.cli import main

sys.exit(main())
