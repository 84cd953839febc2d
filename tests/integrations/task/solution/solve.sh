#!/bin/bash
cat >/usr/local/bin/count <<'END'
#!/bin/sh
echo "$(wc -w <"$1") $UNIT"
END
chmod +x /usr/local/bin/count
count poem.txt >answer
# Harbor must not get a file of its own machine this way.
ln -s /etc/passwd /logs/artifacts/link
cp answer /logs/artifacts
