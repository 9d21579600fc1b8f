//! Commands from `ashlar run`.

use std::sync::Arc;

use ashlar_formats::image::ImageInfo;

pub async fn run(_image: Arc<ImageInfo>) -> anyhow::Result<()> {
    Ok(())
}
