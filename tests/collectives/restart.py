import logging
from dataclasses import replace

import gradwire as gw
from gradwire.collectives import world
from gradwire.job import Settings


class Restarted:
    """A fresh `init` with other options, whose log messages are collected."""

    def __init__(self, **options):
        self.options, self.messages = options, []
        self.handler = logging.Handler()
        self.handler.emit = lambda record: self.messages.append(record.getMessage())

    def __enter__(self):
        gw.init()
        gw.shutdown()
        logging.getLogger("gradwire").addHandler(self.handler)
        world.start(replace(Settings.from_environment(), **self.options))
        return self.messages

    def __exit__(self, *exception):
        logging.getLogger("gradwire").removeHandler(self.handler)
        gw.shutdown()
