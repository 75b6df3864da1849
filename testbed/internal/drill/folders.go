package drill

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// How a node's folder is copied, and later replaced by that copy, as by an operator with a backup.

func (e *exercise) copyOf(n *node) string { return filepath.Join(e.dir, "copies", n.Name) }

func replaceFolder(folder, original string) error {
	return cmp.Or(os.RemoveAll(folder), os.CopyFS(folder, os.DirFS(original)))
}

func (e *exercise) copyFolders(nodes []*node) error {
	if err := refuseRunning(nodes); err != nil {
		return err
	}
	for _, n := range nodes {
		e.site.copies[n.Name] = e.load.Now()
		if err := replaceFolder(e.copyOf(n), n.Data); err != nil {
			return err
		}
	}
	return nil
}

// putBack tells the judge of a region that has gone back as a whole. While one of its nodes has not, nothing may be lost.
func (e *exercise) putBack(nodes []*node) error {
	if err := refuseRunning(nodes); err != nil {
		return err
	}
	for _, n := range nodes {
		if _, ok := e.site.copies[n.Name]; !ok {
			return fmt.Errorf("the folder of %s has not been copied", n.Name)
		}
		if err := replaceFolder(n.Data, e.copyOf(n)); err != nil {
			return err
		}
		n.putBack = true
		if all := e.site.nodesOf(n.Region); !slices.ContainsFunc(all, func(n *node) bool { return !n.putBack }) {
			b := e.site.outages[n.Region]
			b.Copied = b.From
			for _, n := range all {
				b.Copied = min(b.Copied, e.site.copies[n.Name])
			}
			e.history.Breaks = append(e.history.Breaks, b)
		}
	}
	return nil
}
