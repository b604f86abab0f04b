import sys

from edgefer.cli.main import main

sys.exit(main())
