"""The Python client's part in scenario.rs. It cancels by anyio, which cancels clean-ups too."""

import sys

import anyio

import execd.aio


class Run:
    def __init__(self):
        self.scope, self.ended, self.answer = anyio.CancelScope(), anyio.Event(), "ok"

    async def perform(self, workspace, line):
        with self.scope:
            try:
                await workspace.run(line)
            except execd.Error as error:
                self.answer = str(error).replace("\n", " ")
        self.ended.set()


async def main():
    opened, run = [], Run()
    async with await execd.aio.connect() as host, anyio.create_task_group() as tasks:
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            verb, _, rest = line.strip().partition(" ")
            if verb == "open":
                opened.append(await host.open(rest))
            elif verb == "start":
                run = Run()
                tasks.start_soon(run.perform, opened[int(rest[0])], rest[2:])
            else:
                if verb == "cancel":
                    run.scope.cancel()
                await run.ended.wait()
            print(run.answer if verb == "finish" else "ok", flush=True)


anyio.run(main)
