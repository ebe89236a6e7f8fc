package vfs

// Rules say which names in a parent are a program's checkpoints, and when one is
// finished. It is once its files are closed by writers that live on, and all that is set here holds.
type Rules struct {
	// Match is patterns of names, with commas between, and Ignore those that do not count.
	// With Ranks, a % in a pattern stands for each rank's number, and the files are one checkpoint.
	Match  string `json:"match,omitempty"`
	Ignore string `json:"ignore,omitempty"`
	Ranks  int    `json:"ranks,omitempty"`

	Renamed  bool   `json:"renamed,omitempty"`   // it has been renamed to its name
	LastFile string `json:"last_file,omitempty"` // this file in it has been written
	Pointer  string `json:"pointer,omitempty"`   // this file in the parent has been written, and names it
	EndMark  string `json:"end_mark,omitempty"`  // its files, or only the last, end as this format does
}

// Writers is the rules for the programs that crfs knows, by name.
var Writers = map[string]Rules{
	"dcp":         {Match: "*", LastFile: ".metadata"},
	"huggingface": {Match: "checkpoint-*", LastFile: "trainer_state.json", EndMark: "json"},
	"lammps":      {Match: "*", EndMark: "lammps"},
	"lightning":   {Match: "*.ckpt", EndMark: "zip"},
	"orbax":       {Match: "*", Ignore: "*.orbax-checkpoint-tmp*", Renamed: true, LastFile: "_CHECKPOINT_METADATA"},
}
