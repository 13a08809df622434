from hybridpca.cli.main import main

main()
