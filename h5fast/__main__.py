import sys

from h5fast.cli import main

sys.exit(main())
