from nanokimi import settings
from nanokimi.errors import plain_errors
from nanokimi.export import command

if __name__ == "__main__":
    with plain_errors():
        command.export(settings.from_command_line(command.ExportSettings, command.__doc__))
