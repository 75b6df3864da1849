package cli

import (
	"context"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"
)

// UntilInterrupted returns a context that ends when the program is asked to stop. A second signal
// then has its usual effect.
func UntilInterrupted() context.Context {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	context.AfterFunc(ctx, func() {
		time.Sleep(duplicateSignalWindow)
		stop()
	})
	if binary, err := os.Executable(); err == nil && builtByGoRun(binary) {
		// `go run` dies of SIGTERM without passing it on.
		go func(parent int) {
			for os.Getppid() == parent {
				time.Sleep(100 * time.Millisecond)
			}
			stop()
		}(os.Getppid())
	}
	return ctx
}

// duplicateSignalWindow is how soon a second signal still counts as the first. Wrappers such as timeout
// and npm pass on one that the whole process group has had already.
const duplicateSignalWindow = 500 * time.Millisecond

// goRunFolder matches the two places from which `go run` starts a program: a temporary folder and the build cache.
var goRunFolder = regexp.MustCompile(`/go-build\d+/b\d+/exe$|/[0-9a-f]{64}-d$`)

func builtByGoRun(binary string) bool { return goRunFolder.MatchString(filepath.Dir(binary)) }

// CommandFor gives the shortest thing that a user could type, in the same folder, to run binary.
func CommandFor(binary string) string {
	if found, err := exec.LookPath("geminga"); err == nil && sameFile(found, binary) {
		return "geminga"
	}
	if _, err := os.Stat("cmd/geminga/main.go"); err == nil && builtByGoRun(binary) {
		return "go run ./cmd/geminga"
	}
	return ShellQuote(binary)
}

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

var plainWord = regexp.MustCompile(`^[\w./+-]+$`)

func ShellQuote(word string) string {
	if plainWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
