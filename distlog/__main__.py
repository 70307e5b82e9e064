import sys

from distlog.cli.main import main

sys.exit(main())
