package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/mattn/go-isatty"
	"github.com/spf13/cobra"

	"github.com/geminga-mq/geminga/internal/bom"
)

const maxSecretFile = 64 << 10

// ReadSecretFile leaves the path out of its errors: it may be the secret itself, given by mistake.
func ReadSecretFile(flag, path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("cannot read the file that %s names: %w", flag, errors.Unwrap(err))
	}
	defer file.Close()
	return ReadSecret("the file that "+flag+" names", file)
}

// ReadSecret reads a token or a password, without its line end.
func ReadSecret(what string, from io.Reader) (string, error) {
	data, err := io.ReadAll(io.LimitReader(from, maxSecretFile))
	secret := strings.TrimRight(string(bom.Decode(data)), "\r\n")
	switch {
	case err != nil:
		return "", fmt.Errorf("cannot read %s: %w", what, err)
	case secret == "":
		return "", fmt.Errorf("%s is empty", what)
	}
	return secret, nil
}

// Await makes a call that takes no context end with one. A call that is abandoned ends with the program.
func Await[T any](ctx context.Context, call func() (T, error)) (none T, err error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result, 1)
	go func() {
		value, err := call()
		done <- result{value, err}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		return none, ErrInterrupted
	}
}

const confirmTimeout = time.Hour

// Confirm asks before something that cannot be undone, and fails unless the answer is yes.
func Confirm(cmd *cobra.Command, question string) error {
	fmt.Fprintf(cmd.OutOrStdout(), "\n%s [y/N] ", question)
	ctx, cancel := context.WithTimeout(cmd.Context(), confirmTimeout)
	defer cancel()
	line, _ := Await(ctx, func() (string, error) { return bufio.NewReader(cmd.InOrStdin()).ReadString('\n') })
	if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(line))) {
		fmt.Fprintln(cmd.OutOrStdout())
		return errors.New("nothing was changed; answer yes, or give --yes")
	}
	return nil
}

// OnTerminal reports whether a person is there to be asked.
func OnTerminal(cmd *cobra.Command) bool {
	in, isFile := cmd.InOrStdin().(*os.File)
	return isFile && isatty.IsTerminal(in.Fd())
}
