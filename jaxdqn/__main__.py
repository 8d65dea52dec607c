from jaxdqn.cli import main

main()
