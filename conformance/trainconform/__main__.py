import sys

from trainconform.cli import main

sys.exit(main())
