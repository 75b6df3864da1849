// Package version says which build of Geminga is running, and which formats it has.
package version

import (
	"errors"
	"fmt"
	"runtime/debug"
)

// Release is the version that the source is heading for.
const Release = "0.2.0"

// stamp is the commit, if the linker was told it.
var stamp string

// String returns the release and, if the build recorded one, the commit: "0.2.0+3f2a9c1d8e7b".
// It has no spaces, so it can stand in a protocol's version field.
func String() string {
	if stamp != "" {
		return Release + "+" + stamp
	}
	info, ok := debug.ReadBuildInfo()
	if !ok {
		return Release
	}
	return describe(info.Settings)
}

func describe(settings []debug.BuildSetting) string {
	var commit, dirty string
	for _, setting := range settings {
		switch {
		case setting.Key == "vcs.revision":
			commit = setting.Value[:min(12, len(setting.Value))]
		case setting.Key == "vcs.modified" && setting.Value == "true":
			dirty = ".dirty"
		}
	}
	if commit == "" {
		return Release
	}
	return Release + "+" + commit + dirty
}

// The versions that a region, or a link between two regions, can have. Each names the set of formats that may be
// stored or sent. A region's rises only when an operator finalizes an upgrade, so that until then its nodes can go back.
const (
	// V1 is the formats of release 0.1.0.
	V1 = 1
	// V2 adds those of release 0.2.0.
	V2 = 2

	// Newest is the highest that this build has, and the one at which a new region starts.
	Newest = V2
)

// ErrNotFinalized reports a feature that needs a format which its region may not write yet.
var ErrNotFinalized = errors.New("upgrade every node, and run `geminga upgrade finalize`")

// Require refuses a feature unless the region has the version that it needs.
func Require(have, need int, feature string) error {
	if have >= need {
		return nil
	}
	return fmt.Errorf("%s needs region version %d, and this region has version %d: %w", feature, need, have, ErrNotFinalized)
}
