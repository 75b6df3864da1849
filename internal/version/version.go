// Package version says which build of Geminga is running, and which formats it has.
package version

import "runtime/debug"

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
