//! The netboot server on loopback, against tftp-hpa and curl.

#[path = "../examples/netboot_clients/client.rs"]
mod client;

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::path::Path;
use std::process::{Command, Output};

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use self::client::Server;

fn project(more: &str) -> TempDir {
    let dir = TempDir::new().unwrap();
    let manifest = format!("name = 'net'\nversion = '1'\nkernel.hardware = 'vm'\n{more}");
    fs::write(dir.path().join("ashlar.toml"), manifest).unwrap();
    dir
}

fn netboot(dir: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ashlar"));
    command.current_dir(dir).arg("netboot");
    command
}

fn curl(arguments: &str) -> Output {
    let usual = "--silent --fail --path-as-is --noproxy * --max-time 200";
    Command::new("curl").args(usual.split(' ').chain(arguments.split(' '))).output().unwrap()
}

fn log_of(mut server: Server) -> String {
    server.process.kill().unwrap();
    std::io::read_to_string(server.log.take().unwrap()).unwrap()
}

#[test]
fn outside_clients_get_whole_files_and_nothing_else() {
    let dir = project("[[files]]\nfrom = 'noise'\nto = '/noise'");
    let noise: Vec<u8> = (0..750_000u32).flat_map(|n| Sha256::digest(n.to_le_bytes())).collect();
    fs::write(dir.path().join("noise"), &noise).unwrap();
    let server = Server::start(&mut netboot(dir.path())).unwrap();
    let Server { http, tftp, .. } = server;
    let read = |name: &str| fs::read(dir.path().join(name)).unwrap();
    let (root, uki) = (read("out/netboot/root.img"), read("out/netboot/boot.efi"));
    assert!(root.len() > 65_536 * 512 && root.len() % 1024 == 0);

    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    for (length, bytes) in noise.chunks(300).take(300).enumerate() {
        stranger.send_to(&[&[0, 1][..length % 3], &bytes[..length]].concat(), tftp).unwrap();
        let _ = TcpStream::connect(http).unwrap().write_all(&bytes[..length]);
    }
    let mut endless = TcpStream::connect(http).unwrap();
    let _ = endless.write_all(format!("GET /{}", "a".repeat(20_000)).as_bytes());
    assert!(
        endless.read_to_end(&mut Vec::new()).is_ok_and(|length| length < 200) || endless.write(b"a").is_err()
    );

    let arguments = format!("127.0.0.1 {} -m binary -c get root.img copy", tftp.port());
    assert!(Command::new("tftp").args(arguments.split(' ')).current_dir(&dir).status().unwrap().success());
    assert!(read("copy") == root, "past block 65535");
    for size in [512, 1024, 1467, 1468] {
        assert!(
            curl(&format!("--tftp-blksize {size} tftp://{tftp}/boot.efi")).stdout == uki,
            "blocks of {size}"
        );
    }
    let (mut copy, mut to_lose) = (Vec::<u8>::new(), vec![3000, 7, 1]);
    client::tftp(Ipv4Addr::LOCALHOST, tftp, "/boot.efi", |block, bytes| {
        to_lose.pop_if(|next| *next == block).is_none().then(|| copy.extend(bytes)).is_some()
    })
    .unwrap();
    assert!(copy == uki && to_lose.is_empty(), "in windows, with losses");

    assert!(curl(&format!("http://{http}/root.img")).stdout == root);
    assert!(curl(&format!("--continue-at 1000001 http://{http}/root.img")).stdout == root[1_000_001..]);
    assert!(
        String::from_utf8(curl(&format!("--head http://{http}/boot.efi")).stdout)
            .unwrap()
            .contains("application/efi")
    );
    assert_eq!(
        curl(&format!("http://{http}/install/ashlar/release.json")).stdout,
        read("out/netboot/install/ashlar/release.json")
    );

    fs::write(dir.path().join("out/netboot/stray"), "stray").unwrap();
    for path in ["../../keys/db.key", "%2e%2e/%2e%2e/keys/db.key", "/etc/passwd", "stray", "install"] {
        assert_eq!(curl(&format!("http://{http}/{path}")).status.code(), Some(22), "{path}");
        assert_eq!(curl(&format!("tftp://{tftp}/{path}")).status.code(), Some(68), "{path}");
    }
    assert_eq!(curl(&format!("--upload-file /dev/null tftp://{tftp}/boot.efi")).status.code(), Some(69));
    assert!(
        !curl(&format!("--connect-timeout 5 http://127.0.0.2:{}/boot.efi", http.port())).status.success()
    );
    assert!(log_of(server).contains(r#""detail":"root.img","event":"loaded""#));
}

#[test]
fn a_node_config_is_not_given_to_whoever_asks() {
    let dir = project("");
    let write = |name: &str, text: &str| fs::write(dir.path().join(name), text).unwrap();
    write("node.toml", "hostname = 'secret-name'");
    let list = "[machines.'02:00:00:00:00:01']\nnode_config = 'node.toml'\n\
                [machines.'02:00:00:00:00:02']\nnode_config = 'node.toml'\nfrom = '127.0.0.8/31'\nonce = true\n";
    write("netboot.toml", list);
    let server = Server::start(&mut netboot(dir.path())).unwrap();
    let is_given = |name: &str, from: u8| {
        let answer = curl(&format!("--interface 127.0.0.{from} http://{}/machines/{name}.json", server.http));
        String::from_utf8(answer.stdout).unwrap().contains("secret-name")
    };
    assert!(!is_given("02-00-00-00-00-01", 1) && !is_given("default", 1));
    assert_eq!([1, 8, 9].map(|from| is_given("02-00-00-00-00-02", from)), [false, true, false]);
    let log = log_of(server);
    assert!(
        log.contains("not on the segment") && log.contains("given out once") && !log.contains("secret-name")
    );

    for (list, arguments, cause) in [
        (list, "--export www", "cannot keep to `once`"),
        ("[default]\nactoin = 'install'", "--export www", "did you mean \"action\""),
        ("[machines.rack1]", "--export www", "netboot.toml:1"),
        ("[machines.020000000001]\n[machines.02-00-00-00-00-01]", "--export www", "listed twice"),
        ("[default]", "--export www --install", "one or the other"),
        ("", "--interface absent0", "lo (127.0.0.1)"),
    ] {
        write("netboot.toml", list);
        let output = netboot(dir.path()).args(arguments.split(' ')).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(cause), "{list}: {said}");
    }
}
