//! A benchmark: 200 machines netboot at once on loopback. Each loads the UKI by TFTP, then the root by HTTP.
//!
//! Run as `cargo run --release -p ashlar --example netboot_clients -- ASHLAR PROJECT`.

mod client;

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use socket2::{Domain, Socket, Type};

use self::client::Server;

const CLIENTS: u8 = 200;

fn http(from: Ipv4Addr, server: SocketAddr, name: &str, mut expected: &[u8]) -> Result<()> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from((from, 0)).into())?;
    socket.set_read_timeout(Some(Duration::from_secs(20)))?;
    socket.connect(&server.into())?;
    let mut stream = TcpStream::from(socket);
    stream.write_all(format!("GET /{name} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut answer = BufReader::with_capacity(64 << 10, stream);
    while answer.read_line(&mut String::new())? > 2 {}
    while let bytes @ [_, ..] = answer.fill_buf()? {
        expected = expected.strip_prefix(bytes).context("the root differs")?;
        let length = bytes.len();
        answer.consume(length);
    }
    ensure!(expected.is_empty(), "the root was cut short");
    Ok(())
}

fn main() -> Result<()> {
    let [ashlar, project] = &env::args_os().skip(1).map(PathBuf::from).collect::<Vec<_>>()[..] else {
        bail!("give the ashlar program and a project's folder");
    };
    let mut build = Command::new(ashlar);
    build.arg("-C").arg(project).args(["build", "--format", "netboot"]).stdout(Stdio::null());
    ensure!(build.status()?.success(), "the build failed");
    let read = |name| fs::read(project.join("out/netboot").join(name));
    let (uki, root) = (read("boot.efi")?, read("root.img")?);
    let mut server = Server::start(Command::new(ashlar).arg("-C").arg(project).arg("netboot"))?;
    let mut log = server.log.take().context("the server has no log")?;
    thread::spawn(move || io::copy(&mut log, &mut io::sink()));

    let (together, started) = (Barrier::new(CLIENTS.into()), Instant::now());
    let boot = |number| -> Result<()> {
        let (from, mut rest) = (Ipv4Addr::new(127, 0, 1, number), Some(&uki[..]));
        together.wait();
        client::tftp(from, server.tftp, "boot.efi", |_, block| {
            rest = rest.and_then(|rest| rest.strip_prefix(block));
            true
        })?;
        ensure!(rest == Some(&[]), "the UKI differs");
        http(from, server.http, "root.img", &root)
    };
    let failures: Vec<_> = thread::scope(|scope| {
        let clients: Vec<_> = (1..=CLIENTS).map(|number| scope.spawn(move || boot(number))).collect();
        clients.into_iter().filter_map(|client| client.join().expect("no client panics").err()).collect()
    });

    let status = fs::read_to_string(format!("/proc/{}/status", server.process.id()))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no peak memory")?;
    println!(
        "netboot: {CLIENTS} clients, each {} MiB by TFTP and {} MiB by HTTP: {} failed, {:.1} s, server's peak memory {}",
        uki.len() >> 20,
        root.len() >> 20,
        failures.len(),
        started.elapsed().as_secs_f64(),
        peak.trim()
    );
    failures.into_iter().next().map_or(Ok(()), Err)
}
