//! `ashlar run` and `ashlar vm`, as a user calls them.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use ashlar_qemu_tests::{Image, ashlar, eventually, succeed};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

fn children(pid: u32) -> Vec<String> {
    fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
        .unwrap()
        .split_whitespace()
        .map(Into::into)
        .collect()
}

fn has_ended(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn the_example_serves_on_a_forwarded_port_and_ctrl_c_leaves_nothing() {
    let home = tempfile::Builder::new().prefix("a, b").tempdir().unwrap();
    let (example, project) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/web"), home.path().join("web"));
    fs::create_dir(&project).unwrap();
    succeed(
        Command::new("cp").arg("-r").args([example.join("ashlar.toml"), example.join("www")]).arg(&project),
    );
    let mut run = ashlar(home.path());
    run.arg("-C").arg(&project).args(["run", "--offline", "--port", "0:8080", "--timeout", "500"]);
    let mut run = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (console, notes) =
        (BufReader::new(run.stdout.take().unwrap()), BufReader::new(run.stderr.take().unwrap()));
    let (mut console, mut notes) = (console.lines().map(Result::unwrap), notes.lines().map(Result::unwrap));

    let address = notes.find_map(|line| Some(line.strip_prefix("  port 8080 is at ")?.to_owned())).unwrap();
    assert!(address.starts_with("127.0.0.1:"));
    assert!(console.any(|line| line.ends_with("Secure Boot on")));
    assert!(console.any(|line| line.starts_with("ashlar: ready") && line.ends_with("roles=web")));
    let page = succeed(Command::new("curl").args(["-fsS", "--noproxy", "*", "--max-time", "60", &address]));
    assert_eq!(page, fs::read_to_string(example.join("www/index.html")).unwrap());

    let processes = children(run.id());
    let folder = fs::read_link(format!("/proc/{}/cwd", processes[0])).unwrap();
    assert_eq!(processes.len(), 2, "QEMU and swtpm");
    kill_process(Pid::from_child(&run), Signal::INT).unwrap();
    assert_eq!(run.wait().unwrap().code(), Some(130));
    assert!(processes.iter().all(|pid| has_ended(pid)) && !folder.exists());
}

#[test]
fn not_even_sigkill_leaves_a_process() {
    let image = Image::standard();
    let mut run = image
        .ashlar(&image.dir)
        .args(["run", "--offline"])
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut notes = BufReader::new(run.stderr.take().unwrap()).lines();
    assert!(notes.any(|line| line.unwrap().contains("the API is at")));
    let processes = children(run.id());
    assert_eq!(processes.len(), 2, "QEMU and swtpm");
    run.kill().and_then(|()| run.wait()).unwrap();
    eventually("QEMU and swtpm to end", || processes.iter().all(|pid| has_ended(pid)).then_some(()));
}

#[test]
fn until_ready_tells_success_failure_and_time_out_apart() {
    let code = |image: &Image, more: &[&str]| {
        let output = image
            .ashlar(&image.dir)
            .args(["run", "--until-ready", "--fast", "--offline"])
            .args(more)
            .output()
            .unwrap();
        (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    assert_eq!(code(&Image::standard(), &[]).0, 0);
    assert_eq!(code(&Image::standard(), &["--timeout", "200ms"]).0, 124);
    let broken = Image::with(
        "broken",
        "roles.probe.services.bad = { command = ['/usr/bin/false'], restart = 'never' }",
    );
    let (failure, said) = code(&broken, &[]);
    assert!(
        failure == 1 && said.contains("the node failed: service bad exited with code 1"),
        "{failure} {said}"
    );
}

#[test]
fn a_named_vm_keeps_its_disk_and_tpm() {
    let counter = "roles.probe.services.count = { command = ['/usr/bin/sh', '-c', 'echo >> n; echo boot $(wc -l < n)'], restart = 'never' }";
    let (image, home) = (Image::with("counter", counter), tempfile::tempdir().unwrap());
    struct Removed<'a>(&'a Path);
    impl Drop for Removed<'_> {
        fn drop(&mut self) {
            let _ = ashlar(self.0).args(["vm", "rm", "dev"]).output();
        }
    }
    let _removed = Removed(home.path());
    // Only the first start needs the project: the VM remembers it.
    let call = |line: &str| succeed(ashlar(home.path()).current_dir("/").args(line.split(' ')));
    let json = |line: &str| serde_json::from_str::<Value>(&call(line)).unwrap();

    let started = succeed(image.ashlar(home.path()).args(["vm", "start", "dev", "--offline", "--cpus", "1"]));
    assert!(started.starts_with("ashlar: ready"));
    assert_eq!(json("vm list --json")[0]["state"], "running");
    assert_eq!(json("node status --json --node dev")["storage"]["encrypted"], true);
    call("vm stop dev");
    assert!(call("vm console dev").contains("ashlar: powering off"));
    assert_eq!(json("vm list --json")[0]["state"], "stopped");

    call("vm start dev");
    assert!(call("vm console dev").contains("[count] boot 2"));
    assert!(call("node logs count --boot 1 --node dev").contains("boot 1"));
    call("vm kill dev");
    assert_eq!(json("vm list --json")[0]["state"], "stopped");
    call("vm rm dev");
    assert_eq!(json("vm list --json"), Value::Array(vec![]));
    assert_eq!(fs::read_dir(home.path().join("state/ashlar/vms")).unwrap().count(), 0);
}
