//! A site for one machine to boot in: a network namespace of the test's own, with a switch and servers.

use std::fs::{self, File};
use std::net::UdpSocket;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use ashlar_qemu_tests::{Image, Network, Vm, succeed};
use tempfile::TempDir;

const IMAGE: &str = "ASHLAR_TEST_IMAGE_IN_NAMESPACE";
/// The tag of VLAN 10.
const TAG: [u8; 4] = [0x81, 0, 0, 10];

/// Builds the image, then runs the calling test again in new namespaces that end with it, and only there
/// calls `test`. In a user namespace nothing can set the host's clock.
pub fn isolated(image: fn() -> Image, test: impl FnOnce(Site, Vm)) {
    if let Some(dir) = std::env::var_os(IMAGE) {
        let mut vm = Vm::new(&Image { dir: dir.into() });
        vm.machine.network = Network::None;
        vm.skip_firmware();
        ip("link set lo up");
        // Otherwise the site's kernel tells its neighbours that it is no router, and they drop the route.
        fs::write("/proc/sys/net/ipv6/conf/all/forwarding", "1").unwrap();
        return test(Site { folder: TempDir::new().unwrap() }, vm);
    }
    let mut again = Command::new("unshare");
    again.args("--user --map-root-user --net --pid --mount-proc --kill-child".split(' '));
    again.arg(std::env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
    again.env(IMAGE, image().dir).env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap()));
    assert!(succeed(&mut again).contains("1 passed"));
}

pub fn ip(line: &str) -> String {
    succeed(Command::new("ip").args(line.split_whitespace()))
}

pub struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

pub struct Site {
    folder: TempDir,
}

impl Site {
    /// The site gets `10.0.N.1/24` and `fd00:N::1/64` on the link.
    fn serve_on(&self, link: &str, n: u8) {
        ip(&format!("address add 10.0.{n}.1/24 dev {link}"));
        ip(&format!("address add fd00:{n}::1/64 dev {link} nodad"));
    }

    /// A socket in the wall, and a QEMU netdev, both called `name`.
    fn socket(&self, vm: &mut Vm, name: &str) {
        ip(&format!("tuntap add {name} mode tap"));
        ip(&format!("link set {name} up"));
        vm.add(&["-netdev", &format!("tap,id={name},ifname={name},script=no,downscript=no")]);
    }

    /// A socket that leads straight to subnet `n`.
    pub fn own_port(&self, vm: &mut Vm, name: &str, n: u8) {
        self.socket(vm, name);
        self.serve_on(name, n);
    }

    /// A switch with subnet 1 untagged, and subnet 10 in VLAN 10. `edit` sees each frame that VLAN's
    /// servers send.
    ///
    /// The host's kernel need not have VLANs: a thread of ours puts the tags on and takes them off.
    pub fn switch(&self, vm: &mut Vm, ports: &[&str], edit: fn(&mut [u8])) {
        ip("link add switch address 02:00:00:00:01:01 up type bridge mcast_snooping 0");
        self.serve_on("switch", 1);
        for port in ports.iter().chain(&["tagged"]) {
            self.socket(vm, port);
            ip(&format!("link set {port} master switch"));
        }
        self.own_port(vm, "untagged", 10);
        for (hub, name) in [(1, "tagged"), (2, "untagged")] {
            let udp = format!("socket,id={name}-udp,udp=127.0.0.1:9000,localaddr=127.0.0.1:900{hub}");
            vm.add(&["-netdev", &udp]);
            for end in [name, &format!("{name}-udp")] {
                vm.add(&["-netdev", &format!("hubport,id={end}-hub,hubid={hub},netdev={end}")]);
            }
        }
        let relay = UdpSocket::bind("127.0.0.1:9000").unwrap();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 16_384];
            while let Ok((length, from)) = relay.recv_from(&mut buffer) {
                let frame = &mut buffer[..length];
                if from.port() == 9002 {
                    edit(frame);
                    let _ = relay.send_to(&[&frame[..12], &TAG, &frame[12..]].concat(), "127.0.0.1:9001");
                } else if let Some(rest) = frame[12..].strip_prefix(&TAG) {
                    let _ = relay.send_to(&[&frame[..12], rest].concat(), "127.0.0.1:9002");
                }
            }
        });
    }

    fn log_path(&self) -> PathBuf {
        self.folder.path().join("log")
    }

    fn start(&self, command: &mut Command) -> Server {
        let log = File::options().append(true).create(true).open(self.log_path()).unwrap();
        Server(
            command
                .stdout(Stdio::null())
                .stderr(log)
                .spawn()
                .unwrap_or_else(|error| panic!("{command:?}: {error}")),
        )
    }

    pub fn dnsmasq(&self, settings: &str) -> Server {
        let usual =
            "no-daemon conf-file=/dev/null no-resolv no-hosts no-ping leasefile-ro dhcp-authoritative";
        let settings = usual.split(' ').chain(settings.split_whitespace());
        self.start(Command::new("dnsmasq").args(settings.map(|setting| format!("--{setting}"))))
    }

    /// Serves the host's time, and with -x never sets it.
    pub fn chronyd(&self) -> Server {
        let pid_file = format!("pidfile {}", self.folder.path().join("chronyd.pid").display());
        let settings = ["local stratum 2", "allow", "cmdport 0", "bindcmdaddress /", &pid_file];
        self.start(Command::new("chronyd").args(["-x", "-d", "-u", "root"]).args(settings))
    }

    /// How many lines of the servers' logs hold `text`.
    pub fn count(&self, text: &str) -> usize {
        fs::read_to_string(self.log_path()).unwrap().lines().filter(|line| line.contains(text)).count()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- servers ---\n{}", fs::read_to_string(self.log_path()).unwrap_or_default());
        }
    }
}
