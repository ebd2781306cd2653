from grimp_ops.cli import main

main()
