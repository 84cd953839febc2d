"""The tools that read, change and find files."""

import base64
import unittest

from rig import MODES, Case, find, numbers, unbracketed


class Files(Case):
    async def test_tools_say_what_they_can_do(self):
        for mode in MODES:
            async with self.agent(mode=mode) as agent:
                tools = (await agent.client.list_tools()).tools
                self.assertIn(str(self.root), agent.client.instructions)

            def having(hint, tools=tools):
                return " ".join(tool.name for tool in tools if getattr(tool.annotations, hint))

            self.assertEqual(
                having("read_only_hint"), "read list search process_output process_screen changes history"
            )
            self.assertEqual(
                having("destructive_hint"),
                "write edit patch run process_input process_kill git update rewind",
            )
            self.assertEqual(having("open_world_hint"), "run process_input git")
            for tool in tools:
                self.assertTrue(tool.description)
                for field in tool.input_schema["properties"].values():
                    self.assertTrue(field["description"] and isinstance(field["type"], str), tool.name)

    async def test_write_edit_patch_read(self):
        async with self.agent() as agent:
            self.assertEqual(
                await agent("write", path="src/a", content="one\ntwo\n"), "Created src/a, 8 bytes."
            )
            self.assertIn("-two\n+$2", await agent("edit", path=f"{self.root}/src/a", old="two", new="$2"))
            patch = "*** Begin Patch\n*** Add File: b\n+new\n*** End Patch\n"
            self.assertEqual(await agent("patch", patch=patch), "Applied.\nA b")
            self.assertEqual(await agent("read", path="src/a", limit=None), "1\tone\n2\t$2")
            await agent("write", path="large", content="é" * 300_000)
            self.assertRegex(await agent("read", path="large"), r"^1\té{1000} \[cut\]\n\[Long lines")
        self.assertEqual((self.root / "large").read_text(), "é" * 300_000)

    async def test_write_keeps_the_form_of_the_file(self):
        file = self.root / "f"
        self.shell("touch f")
        async with self.agent() as agent:
            for codec in ["utf-8", "utf-16-le", "utf-16-be"]:
                file.write_bytes("\ufeffa\r\nb\r\n".encode(codec))
                self.assertEqual(await agent("read", path="f"), "1\ta\n2\tb")
                await agent("write", path="f", content="A\né\n")
                self.assertEqual(file.read_bytes(), "\ufeffA\r\né\r\n".encode(codec))
                self.assertEqual(await agent("read", path="f", offset=2), "2\té")
            file.write_bytes("表\r\n".encode("sjis"))
            self.assertIn("`encoding`", await agent("read", path="f"))
            await agent.refused("wrong_type", "write", path="f", content="名\n")
            await agent("write", path="f", content="名\n", encoding="shift_jis")
            await agent("edit", path="f", old="名", new="名前", encoding="shift_jis")
            self.assertEqual(await agent("read", path="f", encoding="shift_jis"), "1\t名前")
            self.assertEqual(file.read_bytes(), "名前\r\n".encode("sjis"))

    async def test_errors_show_a_way_on(self):
        self.shell(r"printf 'a\na\n' > twice; printf 'a\0' > binary; ln -s ../home/.gitconfig link")
        async with self.agent() as agent:
            await agent.refused("not_found", "read", path="missing")
            await agent.refused("wrong_type", "read", path="binary")
            await agent.refused("ambiguous", "edit", path="twice", old="a", new="b")
            for path in ["link", "../home/.gitconfig"]:
                await agent.refused("outside_workspace", "read", path=path)
            await agent.refused("not_found", "read", path=f"{self.root.parent}/home/.gitconfig")
            self.assertIn("`path`", await agent.refused("invalid_request", "read", file_path="twice"))
            await agent.refused("invalid_request", "search", pattern="(")
            await agent.refused("invalid_request", "run", command="touch ran", wait_for="(")
            await agent.refused("invalid_request", "run", command="touch ran", wait_seconds=-1)
            await agent.refused("not_found", "run", command="touch ran", cwd="missing")
            await agent.refused("not_found", "process_output", handle="cmd-0")
        self.assertFalse((self.root / "ran").exists())

    async def test_the_agent_cannot_rewrite_its_policy(self):
        self.shell("touch policy.toml")
        async with self.agent("--policy", "policy.toml") as agent:
            await agent.answer("write", {"path": "policy.toml", "content": "allow-net = ['all']"}, True)
        self.assertEqual((self.root / "policy.toml").read_text(), "")

    async def test_images_are_images_up_to_a_limit(self):
        image = b"\x89PNG\r\n\x1a\n".ljust(3_750_000, b"\0")
        (self.root / "fits").write_bytes(image)
        (self.root / "over").write_bytes(image + b"\0")
        async with self.agent() as agent:
            (content,) = (await agent.client.call_tool("read", {"path": "fits"})).content
            self.assertEqual((content.type, content.mime_type), ("image", "image/png"))
            self.assertTrue(base64.b64decode(content.data) == image)
            await agent.refused("too_large", "read", path="over")

    async def test_following_each_cut_gives_everything_once(self):
        self.shell("seq 700 > file; mkdir dir; cd dir; touch $(seq 100 699)")
        async with self.agent("--budget", "1000") as agent:
            for tool, arguments, expected in [
                ("read", {"path": "file"}, [f"{n}\t{n}" for n in numbers(1, 700)]),
                ("search", {"pattern": "."}, [f"file:{n}:{n}" for n in numbers(1, 700)]),
                ("list", {"path": "dir"}, [f"dir/{n}" for n in numbers(100, 699)]),
            ]:
                lines, offset = [], 0
                while offset is not None:
                    text = await agent(tool, **arguments, offset=offset)
                    self.assertLess(len(text), 1100)
                    lines += unbracketed(text)
                    offset = int(find(r"offset (\d+)", text)) if "offset" in text else None
                self.assertEqual(lines, expected)

    async def test_what_git_ignores_is_not_silently_missing(self):
        self.shell(
            "git init -q; echo out > .gitignore; mkdir out src; echo needle > out/a.rs; touch src/b.rs"
        )
        async with self.agent() as agent:
            self.assertRegex(await agent("search", pattern="needle"), r"^No matches.\n.*include_ignored")
            self.assertEqual(
                await agent("search", pattern="needle", include_ignored=True), "out/a.rs:1:needle"
            )
            self.assertEqual(unbracketed(await agent("list", glob="*.rs")), ["src/b.rs"])


if __name__ == "__main__":
    unittest.main()
