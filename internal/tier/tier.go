// Package tier decides what `go test -short` leaves out. Only tests import it.
//
// A helper that starts something slow calls [Full], so a new test that uses the helper stays out of the short tier
// unless its package's TestMain names it to [Run].
package tier

import (
	"flag"
	"fmt"
	"path"
	"reflect"
	"runtime"
	"strconv"
	"strings"
	"testing"
)

// chosen has the names of the slow tests that run under -short too. It is written before any test starts.
var chosen = map[string]bool{}

// Run runs a package's tests, and of the slow ones only those given if the flag -short is set. Under that flag a
// simulation also runs a tenth of its schedules. Flags on the command line win over what is set here.
func Run(m *testing.M, short ...func(*testing.T)) {
	for _, test := range short {
		chosen[path.Ext(runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name())[1:]] = true
	}
	// Tests of nodes mostly wait for timers and disks, so more of them can run at once than there are cores.
	cores := runtime.GOMAXPROCS(0)
	set("test.parallel", max(cores, min(3*cores, 8)))
	flag.Parse()
	if schedules := flag.Lookup("schedules"); schedules != nil && testing.Short() {
		count, _ := strconv.Atoi(schedules.DefValue) // the flag is a number
		set("schedules", max(count/10, 1))
		flag.Parse()
	}
	m.Run()
}

func set(name string, value int) {
	if err := flag.Set(name, fmt.Sprint(value)); err != nil {
		panic(err)
	}
}

// Full skips a test under -short, unless it was named to Run.
func Full(t testing.TB) {
	t.Helper()
	if test, _, _ := strings.Cut(t.Name(), "/"); testing.Short() && !chosen[test] {
		t.Skip("it is too slow for -short")
	}
}
