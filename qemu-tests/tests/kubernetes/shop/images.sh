# shellcheck shell=bash
# Makes the files of a private registry with three images: PostgreSQL and Python from Debian's packages, and Traefik.
# It needs $SLOT, $TOOLS, $EXAMPLE and $PORT.
rm -rf draft && mkdir draft && cd draft || exit
umoci init --layout oci

# from_debian NAME PACKAGES: leaves the tree in NAME/root.
from_debian() (
    mkdir "$1" && cd "$1" || exit
    printf 'name = "it"\nversion = "1"\nkernel.hardware = "vm"\npackages = [%s]\n' "$2" >ashlar.toml
    ashlar build
    fsck.erofs --offset="$SLOT" --extract=root --preserve-perms --no-preserve-owner out/it.raw
    rm -r root/usr/lib/{modules,ashlar} root/usr/sbin/* root/etc/{passwd,group,hosts,hostname,resolv.conf}
    echo 'shop:x:1000:1000::/:/bin/sh' >root/etc/passwd
    cp "$TOOLS/busybox" root/usr/bin/
)
from_debian postgres '{ deb = "postgresql", whole = true, without = ["libllvm19"] }, { deb = "dash", whole = true }'
from_debian app '{ deb = "python3", whole = true }, { deb = "python3-psycopg2", whole = true }'
unshare --map-root-user --root=app/root /usr/bin/python3 -c 'import http.server, pathlib, psycopg2, encodings.idna'
sed 's/host="127.0.0.1"/host="db"/; s/"127.0.0.1", 8000/"", 8000/' "$EXAMPLE/app/shop.py" >app/root/shop.py
mkdir -p traefik/root/lib
ln -s lib traefik/root/lib64
cp app/root/usr/lib/x86_64-linux-gnu/{ld-linux-x86-64.so.2,lib{c.so.6,dl.so.2,pthread.so.0,resolv.so.2}} traefik/root/lib
strip -o traefik/root/traefik "$TOOLS/bin/traefik"
unshare --map-root-user --root=traefik/root /traefik version

printf 'version: 0.1\nstorage: {filesystem: {rootdirectory: images}}\nhttp: {addr: "127.0.0.1:%s"}\n' "$PORT" >registry.yaml
docker-registry serve registry.yaml 2>/dev/null >&2 &
trap 'kill $!' EXIT
for name in postgres app traefik; do
    umoci new --image "oci:$name"
    umoci insert --rootless --image "oci:$name" "$name/root" /
    umoci config --image "oci:$name" --config.user 1000 --config.env PATH=/usr/bin:/usr/lib/postgresql/17/bin
    skopeo --insecure-policy copy --quiet --dest-tls-verify=false --dest-compress-format=zstd \
        "oci:oci:$name" "docker://127.0.0.1:$PORT/$name:1"
done

mkdir registry && mv images registry
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 -subj /CN=registry.test \
    -addext subjectAltName=IP:192.0.2.53 -keyout ../registry.key -out registry/registry.pem
perl -e 'print "reader:", crypt("sesame", q($2b$04$) . "." x 22)' >registry/users
mv registry ..
