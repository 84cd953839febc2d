// The Go package's part in scenario.rs.
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"execd"
)

func main() {
	host, err := execd.Connect(context.Background(), execd.Route{})
	if err != nil {
		panic(err)
	}
	defer host.Close()
	var opened []*execd.Workspace
	var cancel context.CancelFunc
	ended := make(chan error)
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var err error
		switch verb, rest, _ := strings.Cut(lines.Text(), " "); verb {
		case "open":
			var workspace *execd.Workspace
			workspace, err = host.Open(context.Background(), rest, nil)
			opened = append(opened, workspace)
			defer workspace.Close()
		case "start":
			ctx, stop := context.WithCancel(context.Background())
			workspace := opened[rest[0]-'0']
			cancel = stop
			go func() {
				_, err := workspace.Run(ctx, execd.Cmd{Argv: []string{"sh", "-c", rest[2:]}})
				ended <- err
			}()
		case "cancel":
			cancel()
			<-ended
		case "finish":
			err = <-ended
		}
		if refusal := (*execd.Error)(nil); errors.As(err, &refusal) {
			fmt.Println(refusal, refusal.Next)
		} else if err != nil {
			panic(err)
		} else {
			fmt.Println("ok")
		}
	}
}
