//! `ashlar flash`: writes the installer to a USB stick.
//!
//! The device is judged before the build, and is then held exclusively from the question to the last write,
//! so what the user agreed to erase is what is erased.

mod host;
mod refusal;
mod target;
mod transfer;
mod write;

use std::io::{BufRead, Read, Write, stdin, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};
use ashlar_formats::text::printable;
use ashlar_formats::units::ByteSize;
use ashlar_image_builder::contents::Format;
use serde_json::json;

use self::host::Host;
use self::target::Target;
use self::write::Plan;
use super::{Context, node, project};
use crate::report::Steps;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write the installer to a USB stick, or list the sticks
    Flash(Arguments),
}

#[derive(clap::Args)]
pub struct Arguments {
    /// A whole disk, such as /dev/sdb, or a plain file
    device: Option<PathBuf>,
    /// A node.toml to sign and put on the stick, for the installer and the installed node
    #[arg(long, value_name = "FILE", requires = "device")]
    node_config: Option<PathBuf>,
    /// Do not ask
    #[arg(long, short, requires = "device")]
    yes: bool,
    /// Allow a disk that is not removable. One that is in use is still refused
    #[arg(long, requires = "device")]
    force: bool,
    /// Build only from the cache
    #[arg(long, requires = "device")]
    offline: bool,
}

pub fn run(context: &Context, Command::Flash(arguments): Command) -> Result<ExitCode> {
    let host = Host::at(Path::new("/"));
    match &arguments.device {
        Some(device) => flash(context, &host, device, &arguments)?,
        None => list(context, &host)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn list(context: &Context, host: &Host) -> Result<()> {
    let (mut out, sticks) = (stdout().lock(), host.sticks()?);
    let problem = |disk: &host::Disk| refusal::of_disk(disk, false).map(|refusal| refusal.to_string());
    if context.json {
        let entry = |disk: &host::Disk| json!({ "device": disk.info.device(), "disk": disk.info, "problem": problem(disk) });
        return Ok(writeln!(
            out,
            "{}",
            serde_json::to_string_pretty(&sticks.iter().map(entry).collect::<Vec<_>>())?
        )?);
    }
    if sticks.is_empty() {
        eprintln!("No removable disk is attached. Plug a stick in, or name a file to write to.");
    }
    for disk in &sticks {
        writeln!(
            out,
            "/dev/{}{}",
            disk.info,
            problem(disk).map_or(String::new(), |problem| format!(": {problem}"))
        )?;
    }
    Ok(())
}

fn flash(context: &Context, host: &Host, device: &Path, arguments: &Arguments) -> Result<()> {
    let shown = printable(&device.to_string_lossy()).into_owned();
    let refused = || format!("nothing was written to {shown}");
    target::judge(host, device, arguments.force).with_context(refused)?;
    let config = arguments.node_config.as_ref().map(|path| node::sign_config(context, path)).transpose()?;
    let built = project::build_if_stale(context, &[Format::Installer], arguments.offline)?;
    let plan = Plan::new(&built.path(Format::Installer), config.as_ref())?;

    let target = Target::open(host, device, arguments.force, &plan).with_context(refused)?;
    if let Some(description) = &target.description {
        eprintln!("{shown}: {description}");
        ensure!(arguments.yes || agrees(&built.name)?, "{}; answer yes, or give --yes", refused());
    }
    let written = plan.write(&target.file, target.size, &Steps::default());
    let written =
        written.with_context(|| format!("{shown} is not usable as it is; flash it again, or try another"))?;
    if context.json {
        let result = json!({ "device": shown, "name": built.name, "version": built.version, "bytes_written": written });
        writeln!(stdout(), "{result:#}")?;
    } else {
        let (name, version, size) = (&built.name, printable(&built.version), ByteSize(written));
        writeln!(stdout(), "{shown} holds the installer of {name} {version}: {size} written and read back")?;
    }
    Ok(())
}

fn agrees(name: &str) -> Result<bool> {
    eprint!("Erase it and write the installer of {name}? [y/N] ");
    let mut answer = Vec::new();
    stdin().lock().take(80).read_until(b'\n', &mut answer)?;
    Ok(matches!(&answer.trim_ascii().to_ascii_lowercase()[..], b"y" | b"yes"))
}
