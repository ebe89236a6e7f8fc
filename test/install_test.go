package e2e

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/crfs/crfs/internal/testenv"
	"github.com/crfs/crfs/internal/testenv/rig"
)

// sandboxed runs a script as root with its own mounts and processes. What it
// installs goes to overlays, which vanish with it.
func sandboxed(t *testing.T, script string, env ...string) string {
	testenv.Root(t)
	const overlays = `
		for dir in /usr /etc /var /sbin /lib; do
			[ -L $dir ] && continue
			mkdir -p "$LAYERS$dir/upper" "$LAYERS$dir/work"
			mount -t overlay -o "lowerdir=$dir,upperdir=$LAYERS$dir/upper,workdir=$LAYERS$dir/work" overlay $dir
		done
		mount -t tmpfs tmpfs /run
	`
	return rig.Launch{
		Prefix: strings.Fields("unshare --mount --net --pid --fork --kill-child --mount-proc"),
		Env:    append(env, "LAYERS="+testenv.Dir(t)),
		Dir:    testenv.Dir(t),
	}.Must(t, "bash", "-euxo", "pipefail", "-c", overlays+script)
}

// keepsACheckpoint uses whichever crfs is on PATH.
const keepsACheckpoint = `
	mkdir mnt; head -c 5M /dev/urandom >checkpoint
	crfs mount --store store --size 32M mnt; cp checkpoint mnt/; crfs umount mnt
	crfs mount --store store mnt; cmp checkpoint mnt/checkpoint; crfs umount mnt
`

// intercepts needs the library too, which "go install" does not bring.
const intercepts = `
	crfs doctor | grep -E '^ok +library .*/lib/crfs/libcrfs.so'
	crfs mount --store store mnt; crfs run dd if=checkpoint of=mnt/again bs=1M; cmp checkpoint mnt/again
	crfs stats mnt | grep -E 'intercepted share +100.0%'; crfs umount mnt
`

func TestThePackagesInstallAndMount(t *testing.T) {
	testenv.Root(t)
	testenv.Program(t, "dpkg", "dpkg")
	testenv.Program(t, "man", "man-db")
	testenv.Program(t, "rpm", "rpm")
	dist := testenv.Dir(t)
	rig.Launch{Dir: rig.SourceRoot(t), Env: []string{"DIST=" + dist}}.Must(t, "make", "dist")

	t.Run("tarball", func(t *testing.T) {
		sandboxed(t, `tar -xf "$DIST"/*.tar.gz -C /usr/local --strip-components=1; PATH=/usr/local/bin:/usr/bin:/bin`+keepsACheckpoint+intercepts, "DIST="+dist)
	})
	t.Run("glibc 2.28", func(t *testing.T) {
		sysroot := rig.Launch{Dir: rig.SourceRoot(t)}.Run(t, "bash", "scripts/sysroot").Stdout
		testenv.Require(t, sysroot != "", "install micromamba")
		// The old loader refuses a symbol that its glibc lacks. gencat comes with that glibc, and calls write.
		sandboxed(t, `
			tar -xf "$DIST"/*.tar.gz -C /usr/local --strip-components=1; PATH=/usr/local/bin:/usr/bin:/bin
			old="env LD_BIND_NOW=1 $OLD/usr/bin/ld.so --library-path $OLD/lib64"
			$old "$OLD/usr/bin/getconf" GNU_LIBC_VERSION | grep -x 'glibc 2.28'
			mkdir mnt; for n in {1..4}; do printf "$n %0100000d\n" 0; done >messages; $old "$OLD/usr/bin/gencat" catalog messages
			$old /usr/local/bin/crfsd format --store store --size 32M
			$old /usr/local/bin/crfs mount --foreground --store store mnt &
			until mountpoint -q mnt; do sleep 0.1; kill -0 $!; done
			crfs run $old "$OLD/usr/bin/gencat" mnt/catalog messages; cmp catalog mnt/catalog
			crfs stats mnt | grep -E 'intercepted share +(99|100)\.'; crfs umount mnt; wait $!
		`, "DIST="+dist, "OLD="+strings.TrimSpace(sysroot))
	})
	t.Run("rpm", func(t *testing.T) {
		sandboxed(t, `
			PATH=/usr/sbin:/usr/bin:/sbin:/bin
			rpm --dbpath "$PWD/db" --install --nodeps "$DIST"/*.rpm
			rpm --dbpath "$PWD/db" --query --requires crfs | grep -x fuse3
			rpm --dbpath "$PWD/db" --query --configfiles crfs | grep -x /etc/crfs/lend.toml
			test -x /usr/share/crfs/slurm/crfs-prolog -a -x /sbin/mount.crfs -a -f /usr/lib/systemd/system/crfsd.service
			`+keepsACheckpoint+intercepts, "DIST="+dist)
	})
	t.Run("deb", func(t *testing.T) {
		output := sandboxed(t, `
			PATH=/usr/sbin:/usr/bin:/sbin:/bin
			rm -f /etc/dpkg/dpkg.cfg.d/* # small images leave manuals out
			dpkg --no-triggers --install "$DIST"/*.deb
			`+keepsACheckpoint+intercepts+`
			grep -q LimitMEMLOCK=infinity /lib/systemd/system/crfsd.service
			mkdir /var/lib/crfs /run/crfs # as the unit would
			crfsd keygen /etc/crfs/cluster.key
			$(sed -n 's/^ExecStart=//p' /lib/systemd/system/crfsd@.service | sed s/%i/data/) --dry-run | grep data.store
			$(sed -n 's/^ExecStart=//p' /lib/systemd/system/crfsd.service) --size 32M &
			until mount -t crfs shm:///run/crfs/crfsd.sock mnt -o allow_other,pool_size=16M; do sleep 0.1; kill -0 $!; done
			cp checkpoint mnt/; umount mnt

			echo "shm:///run/crfs/crfsd.sock $PWD/mnt crfs ro,_netdev,nofail,x-systemd.automount 0 0" >/etc/fstab
			mount -a; mount -a
			cmp checkpoint mnt/checkpoint
			if touch mnt/new; then exit 1; fi
			crfs umount mnt
			if mountpoint mnt || mount -t crfs store mnt -o bogus; then exit 1; fi

			for page in crfs crfsd mount.crfs; do MANWIDTH=200 man $page; done
			source /usr/share/bash-completion/completions/crfs
			COMP_WORDS=(crfs mount --wri) COMP_CWORD=2; _crfs; echo "completed: ${COMPREPLY[*]}"
			COMP_WORDS=(crfs ru) COMP_CWORD=1; _crfs; echo "completed: ${COMPREPLY[*]}"
			COMP_WORDS=(crfs run sha256su) COMP_CWORD=2; _crfs; echo "completed: ${COMPREPLY[*]}"
		`, "DIST="+dist)
		for _, want := range []string{"crfs mount MOUNTPOINT", "--repair", "crfsd retire SERVER", "_netdev", "completed: --writeback\n", "crfs run COMMAND", "completed: run\n", "completed: sha256sum"} {
			if !strings.Contains(output, want) {
				t.Errorf("the manuals and completions lack %q:\n%s", want, output)
			}
		}
	})
}

// commitSource makes a repository of the source tree as it stands. It has no
// tag: Go's caches take a version's files never to change.
func commitSource(t *testing.T) string {
	repository := filepath.Join(testenv.Dir(t), "crfs")
	rig.Launch{Dir: rig.SourceRoot(t)}.Must(t, "bash", "-eo", "pipefail", "-c", `
		mkdir "$0"; tar -c --exclude=./.git --exclude=./bin --exclude=./dist . | tar -xC "$0"; cd "$0"
		git init -q -b main; git add -A; git -c user.name=test -c user.email=test@localhost commit -qm source`, repository)
	return repository
}

func TestGoInstallFromAGitURL(t *testing.T) {
	testenv.Root(t)
	testenv.Program(t, "git", "git")
	const module = "github.com/crfs/crfs"
	bin, cache := testenv.Dir(t), strings.TrimSpace(rig.Must(t, "go", "env", "GOMODCACHE"))
	rig.Launch{Dir: rig.SourceRoot(t)}.Must(t, "go", "build", "./cmd/...") // the sandbox has no network
	check(t, errors.Join(os.Mkdir(bin+"/upper", 0o755), os.Mkdir(bin+"/work", 0o755)))
	sandboxed(t, `
		mount -t overlay -o "lowerdir=$CACHE,upperdir=$GOBIN/upper,workdir=$GOBIN/work" overlay "$CACHE"
		git config --system url."file://$REPOSITORY".insteadOf https://`+module+`
		GOPRIVATE=`+module+` GOSUMDB=off GOPROXY="file://$CACHE/cache/download" go install `+module+`/cmd/...@main
		PATH=$GOBIN:$PATH; crfsd --version | grep "$(git -C "$REPOSITORY" rev-parse --short=12 main)"`+keepsACheckpoint,
		"GOBIN="+bin, "CACHE="+cache, "REPOSITORY="+commitSource(t))
}
