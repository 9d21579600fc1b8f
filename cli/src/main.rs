fn main() -> std::process::ExitCode {
    ashlar::main()
}
