//! Commands: node.

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(_context: &super::Context, command: Command) -> anyhow::Result<std::process::ExitCode> {
    match command {}
}
