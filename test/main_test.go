// Package e2e tests the built programs through real mounts.
package e2e

import (
	"log"
	"os"
	"strconv"
	"testing"

	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestMain(m *testing.M) {
	if client, err := strconv.Atoi(os.Getenv(contestantVariable)); err == nil {
		if err := compete(client, os.Args[1]); err != nil {
			log.Fatal(err)
		}
		return
	}
	if rank, err := strconv.Atoi(os.Getenv(appenderVariable)); err == nil {
		if err := appendUnderLocks(rank, os.Args[1:]); err != nil {
			log.Fatal(err)
		}
		return
	}
	if seed, err := strconv.ParseUint(os.Getenv(soakJobVariable), 10, 64); err == nil {
		if err := (soakJob{seed, os.Args[1], os.Args[2]}).run(); err != nil {
			log.Fatal(err)
		}
		return
	}
	rig.Main(m)
}
