//! `ashlar flash`, on files and loop devices that the tests make. Nothing boots here.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use ashlar_qemu_tests::{Image, guide, shell, succeed};
use serde_json::Value;
use tempfile::TempDir;

const SIZE: usize = 128 << 20;

struct Bench {
    home: TempDir,
    image: Image,
}

impl Bench {
    /// "stick" is a file that is full of old data.
    fn new() -> Self {
        let bench = Self { home: TempDir::new().unwrap(), image: Image::standard() };
        fs::write(bench.path("stick"), vec![0xa5; SIZE]).unwrap();
        bench
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn ashlar(&self, arguments: &[&str]) -> Command {
        let mut command = self.image.ashlar(self.home.path());
        command.args(arguments).current_dir(&self.home);
        command
    }

    fn sh(&self, script: &str) -> String {
        succeed(&mut shell(self.home.path(), script))
    }

    #[track_caller]
    fn assert_refused(&self, arguments: &[&str], cause: &str) {
        let output = self.ashlar(&["flash"]).args(arguments).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(output.status.code() == Some(1) && said.contains(cause), "{arguments:?}: {said}");
        assert!(fs::read(self.path("stick")).unwrap() == vec![0xa5; SIZE]);
    }

    fn assert_sound(&self, stick: &str) {
        succeed(&mut self.ashlar(&["verify", stick]));
        assert!(self.sh(&format!("sgdisk -v {stick}")).contains("No problems found"));
        let report: Value =
            serde_json::from_str(&succeed(&mut self.ashlar(&["inspect", "--json", stick]))).unwrap();
        let esp_size = &report["partitions"][0]["size"];
        self.sh(&format!(
            "dd if={stick} of=esp bs=1M skip=1 count={esp_size} iflag=count_bytes; fsck.fat -n esp"
        ));
    }
}

#[test]
fn a_used_stick_gets_the_installer_a_table_that_fits_and_the_config() {
    let bench = Bench::new();
    fs::write(bench.path("node.toml"), "hostname = 'first'").unwrap();
    fs::write(bench.path("answer"), "Yes\r\n").unwrap();
    let mut flash = bench.ashlar(&["flash", "stick", "--node-config", "node.toml"]);
    let output = flash.stdin(File::open(bench.path("answer")).unwrap()).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("a file of 128 MiB; it holds unknown data"), "{said}");
    bench.assert_sound("stick");
    assert!(bench.sh("mtype -i stick@@1M ::/ashlar/node-config.json").contains("first"));
    let mut unused = [0];
    File::open(bench.path("stick")).unwrap().read_exact_at(&mut unused, SIZE as u64 - (2 << 20)).unwrap();
    assert_eq!(unused, [0xa5]);

    // Another flash leaves nothing of the config, and no two sticks have the same GUIDs.
    succeed(&mut bench.ashlar(&["flash", "--yes", "stick"]));
    succeed(&mut bench.ashlar(&["flash", "new"]));
    bench.assert_sound("new");
    assert!(!bench.sh("mdir -b -i stick@@1M ::/ashlar").contains("node-config"));
    assert_ne!(bench.sh("partx -go UUID -n 1 stick"), bench.sh("partx -go UUID -n 1 new"));
}

#[test]
fn nothing_is_written_without_a_yes_or_to_a_wrong_target() {
    let bench = Bench::new();
    bench.assert_refused(&["stick"], "give --yes");
    fs::write(bench.path("node.toml"), "install.wipe = true").unwrap();
    bench.assert_refused(&["--yes", "stick", "--node-config", "node.toml"], "must name one disk");
    fs::write(bench.path("small"), "a letter").unwrap();
    bench.assert_refused(&["--yes", "small"], "too small");
    assert_eq!(fs::read(bench.path("small")).unwrap(), b"a letter");
    bench.assert_refused(&["--yes", "."], "neither a disk nor a plain file");
    bench.assert_refused(&["--yes", "no/such/folder"], "does not exist");
    bench.assert_refused(&["--yes", bench.image.out("test-installer.raw").to_str().unwrap()], "image itself");
}

#[test]
fn the_guide_makes_a_stick_that_verifies() {
    let home = TempDir::new().unwrap();
    let stick = home.path().join("stick");
    File::create(&stick).unwrap().set_len(1 << 30).unwrap();
    let script = guide("usb.md", "sh").concat().replace("/dev/sdX", stick.to_str().unwrap());
    assert!(!script.contains("/dev/"), "the guide names a device that the test does not replace");
    let said = succeed(&mut shell(home.path(), &format!("{{\n{script}\n}} <<< yes")));
    assert!(
        said.contains("holds the installer of demo") && said.contains("ashlar/node-config.json"),
        "{said}"
    );
}

struct Loop(String);

impl Loop {
    fn over(file: &Path, sector_size: &str) -> Self {
        Self(
            succeed(Command::new("losetup").args(["--find", "--show", "-b", sector_size]).arg(file))
                .trim()
                .into(),
        )
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        let _ = Command::new("losetup").args(["--detach", &self.0]).status();
    }
}

/// Not in the usual suite, because making a loop device needs root.
#[test]
fn long_a_block_device_is_written_only_when_forced_free_and_of_the_right_sectors() {
    let bench = Bench::new();
    let large_sectors = Loop::over(&bench.path("stick"), "4096");
    bench.assert_refused(&["--yes", "--force", &large_sectors.0], "sector size is 4096");

    let device = Loop::over(&bench.path("stick"), "512");
    bench.assert_refused(&["--yes", &device.0], "not a removable disk");
    let exclusive = rustix::fs::OFlags::EXCL.bits().cast_signed();
    let held = File::options().read(true).custom_flags(exclusive).open(&device.0).unwrap();
    bench.assert_refused(&["--yes", "--force", &device.0], "in use");
    drop(held);
    succeed(&mut bench.ashlar(&["flash", "--yes", "--force", &device.0]));
    bench.assert_sound(&device.0);
}
