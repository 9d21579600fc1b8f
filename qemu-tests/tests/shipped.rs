//! What users are given: the packages, and the examples. `examples/web` is in run.rs.

use std::path::{Path, PathBuf};
use std::process::Command;

use ashlar_formats::units::MIB;
use ashlar_qemu_tests::{ashlar, ashlar_path, succeed};
use serde_json::Value;
use tempfile::TempDir;

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A copy of an example, without what was built in it.
fn example(name: &str) -> TempDir {
    let home = TempDir::new().unwrap();
    let copy = r#"tar -C "$0" --exclude=keys --exclude=out --exclude=ashlar.lock -c . | tar -x"#;
    succeed(Command::new("sh").args(["-ec", copy]).arg(repository("examples").join(name)).current_dir(&home));
    home
}

#[test]
fn the_deb_and_the_tarball_hold_one_ashlar_and_it_runs_the_ci_example() {
    let (home, unpacked) = (example("ci"), TempDir::new().unwrap());
    succeed(
        Command::new(repository("scripts/dist"))
            .arg(ashlar_path())
            .arg(unpacked.path())
            .env("SOURCE_DATE_EPOCH", "1"),
    );
    let unpack =
        "dpkg-deb -x ashlar_*.deb deb; mkdir tar; tar -C tar --strip-components=1 -xf ashlar-*.tar.gz
                  diff -r deb/usr tar; zgrep -q Example tar/share/man/man1/ashlar-node-update.1.gz
                  bash -n tar/share/bash-completion/completions/ashlar";
    succeed(Command::new("sh").args(["-ec", unpack]).current_dir(&unpacked));

    let manifest = std::fs::read_to_string(home.path().join("ashlar.toml")).unwrap();
    let words = manifest.lines().find_map(|line| line.strip_prefix("#   ashlar ")).unwrap().split(' ');
    let mut run = Command::new(unpacked.path().join("tar/bin/ashlar"));
    run.envs(ashlar(home.path()).get_envs().filter_map(|(key, value)| Some((key, value?))));
    assert!(
        succeed(run.args(words).current_dir(&home).stdin(std::process::Stdio::null()))
            .contains("1 packets received")
    );
}

#[test]
fn the_kubernetes_example_builds_within_its_size_and_diff_finds_a_change() {
    let home = example("kubernetes");
    let run = |line: &str| succeed(ashlar(home.path()).current_dir(&home).args(line.split(' ')));
    run("build --format disk,update");
    let report: Value = serde_json::from_str(&run("inspect out/kube.raw --json")).unwrap();
    let boot_files: u64 = report["boot_files"].as_object().unwrap().values().flat_map(Value::as_u64).sum();
    let contents = report["root"]["size"].as_u64().unwrap() + boot_files;
    println!("contents: {} MiB", contents / MIB);
    assert!(contents < 250 * MIB, "{contents}");
    assert_eq!(run("lock --update"), "", "it was locked a moment ago");

    std::fs::rename(home.path().join("out/kube.update"), home.path().join("before")).unwrap();
    let manifest = std::fs::read_to_string(home.path().join("ashlar.toml")).unwrap();
    std::fs::write(
        home.path().join("ashlar.toml"),
        manifest + "[[packages]]\ndeb = 'hostname'\ntake = ['/usr/bin/hostname']",
    )
    .unwrap();
    assert!(run("lock").starts_with("+ hostname "));
    run("build");
    let found = run("diff before out/kube.raw");
    for line in
        ["Packages: 1 differ\n+ hostname ", "differ\n+ /usr/bin/hostname ", "~ /usr/lib/ashlar/packages.json"]
    {
        assert!(found.contains(line), "{found}");
    }
}
