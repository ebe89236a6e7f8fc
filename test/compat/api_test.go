//go:build compat

package compat

import (
	"go/types"
	"maps"
	"slices"
	"strings"
	"testing"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"
	"golang.org/x/tools/go/types/typeutil"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

func TestGoAPI(t *testing.T) {
	t.Parallel()
	for _, commit := range releases {
		t.Run(commit[:7], func(t *testing.T) {
			for _, message := range breaks(t, sourceOf(t, commit), rig.SourceRoot(t)) {
				t.Error(message)
			}
		})
	}
}

// breaks returns the incompatible changes between two trees of one module.
//
// By itself apidiff knows a type of another package only by path and name: it
// would object to a move, and miss a field removed from behind an alias. So an
// internal package is known here by its name, and is compared too, cut down to
// the types that the public packages exposed.
func breaks(t *testing.T, oldDir, newDir string) []string {
	old, now := load(t, oldDir), load(t, newDir)
	exposed := exposure{}
	for _, pkg := range old {
		for _, object := range objectsOf(pkg) {
			if object.Exported() && !isInternal(pkg) {
				exposed.visit(object.Type())
			}
		}
	}
	if len(exposed) == 0 {
		t.Fatalf("found no API in %s", oldDir)
	}
	var messages []string
	for _, path := range slices.Sorted(maps.Keys(old)) {
		pkg := old[path]
		if isInternal(pkg) {
			refill(pkg, path, slices.DeleteFunc(objectsOf(pkg), func(object types.Object) bool { return !exposed[object] }))
		}
		if now[path] == nil {
			if pkg.Scope().Len() > 0 {
				messages = append(messages, path+": removed")
			}
			continue
		}
		for _, change := range apidiff.Changes(pkg, now[path]).Changes {
			if !change.Compatible {
				messages = append(messages, path+": "+change.Message)
			}
		}
	}
	return messages
}

// load returns a module's packages by path, with each internal one at internal/NAME.
func load(t *testing.T, dir string) map[string]*types.Package {
	config := &packages.Config{Context: t.Context(), Dir: dir, Mode: packages.NeedName | packages.NeedTypes, BuildFlags: []string{"-trimpath"}}
	loaded, err := packages.Load(config, "./...")
	check(t, err)
	byPath := map[string]*types.Package{}
	for _, pkg := range loaded {
		if len(pkg.Errors) > 0 {
			t.Fatalf("load %s: %v", pkg.PkgPath, pkg.Errors)
		}
		if pkg.Name == "main" || len(objectsOf(pkg.Types)) == 0 {
			continue
		}
		if isInternal(pkg.Types) {
			refill(pkg.Types, "internal/"+pkg.Name, objectsOf(pkg.Types))
		}
		if byPath[pkg.Types.Path()] != nil {
			t.Fatalf("two internal packages are named %s, so a move cannot be followed", pkg.Name)
		}
		byPath[pkg.Types.Path()] = pkg.Types
	}
	return byPath
}

func isInternal(pkg *types.Package) bool {
	return slices.Contains(strings.Split(pkg.Path(), "/"), "internal")
}

func objectsOf(pkg *types.Package) (objects []types.Object) {
	for _, name := range pkg.Scope().Names() {
		objects = append(objects, pkg.Scope().Lookup(name))
	}
	return objects
}

// refill changes a package in place, because its objects point to it.
func refill(pkg *types.Package, path string, objects []types.Object) {
	*pkg = *types.NewPackage(path, pkg.Name())
	for _, object := range objects {
		pkg.Scope().Insert(object)
	}
}

// exposure is the named types that another module can get hold of.
type exposure map[types.Object]bool

func (e exposure) visit(typ types.Type) {
	switch typ := types.Unalias(typ).(type) {
	case *types.Named:
		for argument := range typ.TypeArgs().Types() {
			e.visit(argument)
		}
		if !e[typ.Obj()] {
			e[typ.Obj()] = true
			e.visit(typ.Origin().Underlying())
			e.visitMethods(slices.Collect(typ.Origin().Methods()))
		}
	case *types.Interface:
		e.visitMethods(slices.Collect(typ.Methods()))
	case *types.Struct:
		for field := range typ.Fields() {
			if field.Exported() || field.Embedded() && mayPromote(field.Type()) {
				e.visit(field.Type())
			}
		}
	case *types.Signature:
		for _, variable := range slices.AppendSeq(slices.Collect(typ.Params().Variables()), typ.Results().Variables()) {
			e.visit(variable.Type())
		}
	case *types.Map:
		e.visit(typ.Key())
		e.visit(typ.Elem())
	case interface{ Elem() types.Type }:
		e.visit(typ.Elem())
	}
}

// mayPromote reports whether embedding a type can add an exported field or
// method. If not, and the field is unexported, no other module can use it.
func mayPromote(typ types.Type) bool {
	if pointer, ok := typ.Underlying().(*types.Pointer); ok {
		typ = pointer.Elem()
	}
	if fields, ok := typ.Underlying().(*types.Struct); ok {
		for field := range fields.Fields() {
			if field.Exported() || field.Embedded() {
				return true
			}
		}
	}
	return slices.ContainsFunc(typeutil.IntuitiveMethodSet(typ, nil), func(method *types.Selection) bool { return method.Obj().Exported() })
}

func (e exposure) visitMethods(methods []*types.Func) {
	for _, method := range methods {
		if method.Exported() {
			e.visit(method.Type())
		}
	}
}

func TestTheAPICheckFollowsMovesAndSeesThroughAliases(t *testing.T) {
	t.Parallel()
	module := func(t *testing.T, edits ...string) string {
		dir, edit := testenv.Dir(t), strings.NewReplacer(edits...)
		for name, text := range map[string]string{
			"go.mod": "module example\ngo 1.26",
			"internal/medium/medium.go": `package medium
				type Disk struct{ Stats []Stats; cache Cache; opaque; *counters; locker }
				type opaque = Opaque
				type Opaque struct{ secret int }
				type counters struct{ Reads Count }
				type Count int
				type locker struct{}
				func (*locker) Lock() Token { return 0 }
				type Token int
				func (*Disk) Sync() {}
				type Stats struct{ Writes int }
				type Cache struct{ Hits int }
				type Options struct{ Direct bool }`,
			"store/store.go": `package store
				import "example/internal/medium"
				type Options = medium.Options
				func Open() *medium.Disk { return nil } // more`,
		} {
			putFile(t, dir+"/"+edit.Replace(name), []byte(edit.Replace(text)))
		}
		return dir
	}
	old := module(t)
	for _, c := range []struct{ from, to, want string }{
		{"// more", "; type Disk = medium.Disk", ""},
		{"Hits", "Misses", ""},
		{"Opaque", "Hidden", ""},
		{"Count int", "Count string", "internal/medium: Count: changed from int to string"},
		{"Token int", "Token uint", "internal/medium: Token: changed from int to uint"},
		{"Open", "open", "example/store: Open: removed"},
		{"*medium.Disk", "*medium.Cache", "example/store: Open: changed from func() *internal/medium.Disk to func() *internal/medium.Cache"},
		{"Direct", "direct", "internal/medium: Options.Direct: removed"},
		{"Writes int", "Writes uint", "internal/medium: Stats.Writes: changed from int to uint"},
		{"Sync", "Flush", "internal/medium: (*Disk).Sync: removed"},
		{"store/store.go", "other/store.go", "example/store: removed"},
	} {
		got := breaks(t, old, module(t, "internal/medium", "internal/disks/medium", c.from, c.to))
		expectEqual(t, "after a move, and "+c.from+" to "+c.to, strings.Join(got, "\n"), c.want)
	}
}
