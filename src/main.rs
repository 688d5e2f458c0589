//! The `larder` command.

fn main() -> std::process::ExitCode {
    wasm_larder::run(std::env::args_os())
}
