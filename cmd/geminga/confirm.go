package main

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"
)

const confirmTimeout = time.Hour

// confirm asks before something that cannot be undone, and fails unless the answer is yes.
func confirm(cmd *cobra.Command, question string) error {
	fmt.Fprintf(cmd.OutOrStdout(), "\n%s [y/N] ", question)
	line, _ := callWithTimeout(cmd.Context(), confirmTimeout, func() (string, error) { return bufio.NewReader(cmd.InOrStdin()).ReadString('\n') })
	if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(line))) {
		fmt.Fprintln(cmd.OutOrStdout())
		return errors.New("nothing was changed; answer yes, or give --yes")
	}
	return nil
}

// onTerminal reports whether a person is there to be asked.
func onTerminal(cmd *cobra.Command) bool {
	in, isFile := cmd.InOrStdin().(*os.File)
	return isFile && isatty.IsTerminal(in.Fd())
}
