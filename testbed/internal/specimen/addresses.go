package specimen

import (
	"cmp"
	"encoding/json"
	"path/filepath"

	"go.etcd.io/bbolt"
)

// Readdress tells the metadata member in a node's data folder where its region's members are now, by their names.
// Raft finds them only at the addresses that it has stored, and the ports of the machine that wrote a specimen may be taken.
// Nothing else in the folder is changed.
func Readdress(data string, addresses map[string]string) error {
	db, err := bbolt.Open(filepath.Join(data, "metadata/member/snap/db"), 0o600, nil)
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bbolt.Tx) error {
		members, moved := tx.Bucket([]byte("members")), map[string][]byte{}
		err := members.ForEach(func(id, value []byte) (err error) {
			var member map[string]json.RawMessage
			var name string
			if err := cmp.Or(json.Unmarshal(value, &member), json.Unmarshal(member["name"], &name)); err != nil {
				return err
			}
			member["peerURLs"], err = json.Marshal([]string{"http://" + addresses[name]})
			if err == nil {
				moved[string(id)], err = json.Marshal(member)
			}
			return err
		})
		for id, value := range moved {
			err = cmp.Or(err, members.Put([]byte(id), value))
		}
		return err
	})
	return cmp.Or(err, db.Close())
}
