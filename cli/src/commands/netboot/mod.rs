//! `ashlar netboot`: DHCP, TFTP and HTTP for one image, on one interface.
//!
//! ```text
//! firmware ─ DHCP → TFTP or HTTP: boot.efi ─→ init ─ DHCP again → HTTP: root.img, its order, progress
//! ```
//!
//! Every packet is a stranger's. No request names a path on this machine, and every table has a limit.

mod dhcp;
mod files;
mod http;
mod leases;
mod link;
mod log;
mod machines;
mod slots;
mod tftp;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use ashlar_image_builder::contents::Format;
use clap::ArgGroup;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use self::dhcp::Responder;
use self::files::Files;
use self::leases::{Leases, Range};
use self::link::Link;
use self::log::Log;
use self::machines::Machines;
use super::Context;
use super::project::build_if_stale;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Boot or install machines over the network: PXE, UEFI HTTP boot and iPXE
    ///
    /// By default this answers beside the site's own DHCP server, and hands out no addresses.
    Netboot(Arguments),
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("where").required(true))]
pub struct Arguments {
    /// The interface to serve on
    #[arg(long, value_name = "NAME", group = "where")]
    interface: Option<String>,
    /// The same, by its IPv4 address
    #[arg(long, value_name = "IP", group = "where")]
    address: Option<Ipv4Addr>,
    /// Serve nothing: write the machines' orders into DIR/machines, for another web server
    #[arg(long, value_name = "DIR", group = "where")]
    export: Option<PathBuf>,

    /// What each machine does [default: netboot.toml in the project, if there is one]
    #[arg(long, value_name = "FILE")]
    machines: Option<PathBuf>,
    /// Install every machine that is not listed, instead of running it from memory
    #[arg(long)]
    install: bool,
    /// The node config for every machine that is not listed
    #[arg(long, value_name = "FILE")]
    node_config: Option<PathBuf>,

    /// Hand out addresses as well. Only for a network that has no DHCP server
    #[arg(long, value_name = "FIRST-LAST")]
    dhcp_range: Option<Range>,
    /// The router to name in those leases
    #[arg(long, value_name = "IP", requires = "dhcp_range")]
    router: Option<Ipv4Addr>,
    /// A DNS server to name in those leases
    #[arg(long, value_name = "IP", requires = "dhcp_range")]
    dns: Vec<Ipv4Addr>,
    /// Answer no DHCP: the site's server points machines here
    #[arg(long, conflicts_with = "dhcp_range")]
    no_dhcp: bool,

    /// 0 takes a free one
    #[arg(long, value_name = "PORT", default_value_t = 7480)]
    http_port: u16,
    /// Firmware knows only 69
    #[arg(long, value_name = "PORT", default_value_t = 69)]
    tftp_port: u16,
    /// Build only from what is in the cache
    #[arg(long)]
    offline: bool,
}

/// What the three protocols share.
struct Site {
    link: Link,
    files: Files,
    machines: Machines,
    log: Log,
}

pub fn run(context: &Context, Command::Netboot(arguments): Command) -> Result<ExitCode> {
    let link =
        arguments.export.is_none().then(|| Link::find(arguments.interface.as_deref(), arguments.address));
    let link = link.transpose()?;
    let built = build_if_stale(context, &[Format::Netboot], arguments.offline)?;
    let machines = Machines::load(context, &arguments)?;
    let Some(link) = link else {
        return arguments.export.iter().try_for_each(|dir| machines.export(dir)).map(|()| ExitCode::SUCCESS);
    };
    let files = Files::open(&built.path(Format::Netboot))?;

    // Each transfer takes a descriptor, and the usual soft limit is 1024.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let site = Arc::new(Site { link, files, machines, log: Log::new(context.json) });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(site, &arguments, &format!("{} {}", built.name, built.version)))?;
    Ok(ExitCode::SUCCESS)
}

/// Takes every port before it answers on any, and runs until it is told to stop.
async fn serve(site: Arc<Site>, arguments: &Arguments, image: &str) -> Result<()> {
    let link = &site.link;
    let (web, tftp) =
        (link.listen(arguments.http_port)?, link.udp(link.address(), arguments.tftp_port, "TFTP")?);
    let (web_address, tftp_address) =
        (SocketAddrV4::new(link.address(), web.local_addr()?.port()), tftp.local_addr()?);
    let leases =
        arguments.dhcp_range.map(|range| Leases::new(range, link.network, arguments.router)).transpose()?;
    let role = match (arguments.no_dhcp, arguments.dhcp_range) {
        (true, _) => "off".into(),
        (false, Some(range)) => format!("handing out {range}"),
        (false, None) => "beside the site's server".into(),
    };
    if !arguments.no_dhcp {
        let (router, dns) = (arguments.router, arguments.dns.clone());
        let responder = Responder { network: link.network, web: web_address, leases, router, dns };
        tokio::spawn(dhcp::serve(site.clone(), dhcp::Sockets::open(link)?, responder));
    }
    tokio::spawn(tftp::serve(site.clone(), tftp));
    tokio::spawn(http::serve(site.clone(), web));

    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let (http, tftp) = (format!("http://{web_address}/"), format!("tftp://{tftp_address}/"));
    site.log.announce(
        &format!("Serving {image} on {}: {http}, {tftp}, DHCP {role}\n{}", link.name, site.machines),
        &serde_json::json!({ "event": "serving", "interface": link.name, "http": http, "tftp": tftp }),
    );
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
