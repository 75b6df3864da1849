package node

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/geminga-mq/geminga/internal/stored"
	"github.com/geminga-mq/geminga/storage"
)

// The version of node.json stands for the layout of the whole folder.
var folderFormat = stored.Format{Name: "data folder", Version: 1}

type folderOwner struct {
	Region string `json:"region"`
	Node   string `json:"node"`
}

// lockFolder locks a data folder, and checks that it is this node's or new.
func lockFolder(dir, region, node string) (unlock func() error, err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("cannot make the data folder: %w", err)
	}
	lock := flock.New(filepath.Join(dir, "lock"))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("cannot lock the data folder: %w", err)
	}
	if !locked {
		return nil, fmt.Errorf("the data folder %s is in use by another geminga; stop that one, or choose another folder", dir)
	}
	if err := checkOwner(dir, folderOwner{Region: region, Node: node}); err != nil {
		return nil, errors.Join(err, lock.Unlock())
	}
	return lock.Unlock, nil
}

func checkOwner(dir string, self folderOwner) error {
	path := filepath.Join(dir, "node.json")
	var owner folderOwner
	err := folderFormat.ReadFile(path, &owner)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return folderFormat.WriteFile(path, self)
	case err == nil && owner != self:
		return fmt.Errorf("the data folder %s belongs to node %s of region %s, not to node %s of region %s",
			dir, owner.Node, owner.Region, self.Node, self.Region)
	}
	return err
}

// StoppedLedgers describes the ledgers in the data folder of a node that is not running, and changes nothing
// there. Unreadable names the volumes that may hold more.
func StoppedLedgers(dir string) (ledgers []storage.LedgerDetail, unreadable []string, err error) {
	// `up` and `init` keep a node's data below its own folder.
	if _, err := os.Stat(filepath.Join(dir, "data", "node.json")); err == nil {
		dir = filepath.Join(dir, "data")
	}
	var owner folderOwner
	if err := folderFormat.ReadFile(filepath.Join(dir, "node.json"), &owner); errors.Is(err, fs.ErrNotExist) {
		return nil, nil, fmt.Errorf("%s is no node's data folder; name the one that holds node.json", dir)
	} else if err != nil {
		return nil, nil, err
	}
	lock := flock.New(filepath.Join(dir, "lock"), flock.SetFlag(os.O_RDONLY))
	if locked, err := lock.TryRLock(); err != nil && !errors.Is(err, fs.ErrNotExist) { // a backup may have left it out
		return nil, nil, fmt.Errorf("cannot lock the data folder: %w", err)
	} else if err == nil && !locked {
		return nil, nil, fmt.Errorf("node %s is running in %s; stop it first, or ask it with --url in place of --dir", owner.Node, dir)
	}
	defer func() { _ = lock.Unlock() }()
	return storage.StoppedNode{
		Region: owner.Region, Node: owner.Node, MetadataDir: filepath.Join(dir, "metadata"), Dir: filepath.Join(dir, "ledgers"),
	}.Ledgers()
}
