import sys

from distlog.view.main import main

sys.exit(main())
