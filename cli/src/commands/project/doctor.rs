pub fn run(_: &crate::commands::Context) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("nothing is checked yet")
}
