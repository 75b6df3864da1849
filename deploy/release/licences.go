package main

import (
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const noticesHeading = `Geminga's binary contains the Go runtime and the modules below, unchanged. Their licences and notices follow.
The source of each can be had with "go mod download MODULE@VERSION".
`

var legalName = regexp.MustCompile(`(?i)^(\w+-)?((un)?licen[cs]e|copying|copyright|notice|patents)([-._].*)?$`)

// linked is a module, and the folders below its own of the packages that are compiled in.
type linked struct {
	name, dir string
	packages  []string
}

// notices gathers the licences of all that is linked in for one platform.
func (s source) notices(env []string) ([]byte, error) {
	const format = "{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}}\t{{.Dir}}\t{{slice $.ImportPath (len .Path)}}/\n{{end}}{{end}}"
	listing, err := s.output(env, "go", "list", "-deps", "-f", format, program)
	if err != nil {
		return nil, err
	}
	modules := map[string]linked{}
	for line := range strings.Lines(listing) {
		if fields := strings.Split(strings.TrimSpace(line), "\t"); len(fields) == 3 {
			modules[fields[0]] = linked{fields[0], fields[1], append(modules[fields[0]].packages, fields[2])}
		}
	}
	toolchain, err := s.output(env, "go", "env", "GOVERSION", "GOROOT")
	if err != nil {
		return nil, err
	}
	name, root, _ := strings.Cut(toolchain, "\n")
	modules[""] = linked{name, root, []string{"/"}}

	text := []byte(noticesHeading)
	for _, key := range slices.Sorted(maps.Keys(modules)) {
		if text, err = modules[key].appendNotices(text); err != nil {
			return nil, err
		}
	}
	return text, nil
}

// appendNotices looks in every folder from a package's up to the module's, since copied code keeps its own licence.
func (m linked) appendNotices(text []byte) ([]byte, error) {
	folders, before := map[string]bool{}, len(text)
	for _, folder := range m.packages {
		for folder = path.Clean(folder); !folders[folder]; folder = path.Dir(folder) {
			folders[folder] = true
		}
	}
	for _, folder := range slices.Sorted(maps.Keys(folders)) {
		entries, err := os.ReadDir(filepath.Join(m.dir, folder))
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if entry.IsDir() || !legalName.MatchString(entry.Name()) || path.Ext(entry.Name()) == ".go" {
				continue
			}
			data, err := os.ReadFile(filepath.Join(m.dir, folder, entry.Name()))
			if err != nil {
				return nil, err
			}
			text = fmt.Appendf(text, "\n======== %s%s\n\n%s", m.name, path.Join(folder, entry.Name()), data)
		}
	}
	if len(text) == before {
		return nil, fmt.Errorf("%s has no licence file in %s, so it cannot be shipped", m.name, m.dir)
	}
	return text, nil
}
