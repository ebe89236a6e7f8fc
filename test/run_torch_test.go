//go:build jobs

package e2e

import (
	"testing"

	"github.com/crfs/crfs/internal/testenv/rig"
)

// Given a name, torch.save writes from C++. Given a file, it writes through Python.
const torchJob = `
import torch
torch.manual_seed(1)
state = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(8)]).state_dict()
torch.save(state, "by-name.pt")
with open("by-file.pt", "wb") as file: torch.save(state, file)
for name in "by-name.pt", "by-file.pt":
    assert all(torch.equal(value, state[key]) for key, value in torch.load(name, mmap=True).items())
`

func TestRunChangesNoByteOfTorch(t *testing.T) {
	python := frameworks(t) + "/python"
	without, with := expectSameFiles(t, func(launch rig.Launch) { launch.Must(t, python, "-c", torchJob) })
	expectIntercepted(t, with, without.requested*3/4, unbounded)
}
