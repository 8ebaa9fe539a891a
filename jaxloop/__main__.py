from jaxloop.commands.main import main

main()
