package node

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/geminga-mq/geminga/storage"
)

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
