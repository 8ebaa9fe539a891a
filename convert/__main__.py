from convert.command import EPILOG, command
from jaxloop.commands.app import run_alone

run_alone(command, "python -m convert", EPILOG)
