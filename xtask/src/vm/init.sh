#!/bin/busybox sh
# The first process of the virtual machine. It runs /job in the host's file system, which it cannot
# change. If there is a file /systemd, the job is a service of the host's systemd program.
# A file /release names another root on its first line, and then directories to keep of the host's.
/bin/busybox --install -s /bin
export PATH=/bin
mkdir /host /outer /changes
run_job='HOME=/run/tmp TMPDIR=/run/tmp /bin/sh /run/job </dev/null
    printf "\nLOCKSTEP-VM-EXIT %s\n" $?
    /run/busybox poweroff -f'

mount_host() {
    find /modules -name '*.xz' -exec unxz {} +
    # Modules load in no particular order, so repeat: each pass loads those whose dependencies are
    # now there.
    for pass in 1 2 3 4; do
        for module in /modules/*.ko; do insmod "$module" 2>/dev/null; done
    done
    mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
}

# Adds a writable overlay in memory, and keeps the host's own services and mounts from starting.
make_writable() {
    mount -t tmpfs tmpfs /changes &&
        mkdir /changes/upper /changes/work &&
        mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /host &&
        mount -t tmpfs -o mode=755 tmpfs /host/etc/systemd/system &&
        rm -f /host/etc/fstab /host/.dockerenv &&
        ln -s /dev/null /host/etc/systemd/system/systemd-tmpfiles-setup.service
}

use_release() {
    mount --move /host /outer && {
        read -r root && mount --bind "/outer$root" /host && make_writable || return
        echo 127.0.0.1 localhost >/host/etc/hosts
        while read -r kept; do
            mkdir -p "/host$kept" && mount --bind "/outer$kept" "/host$kept" || return
        done
    } </release
}

prepare() {
    cd /host &&
        mount -t proc proc proc &&
        mount -t sysfs sysfs sys &&
        mount -t cgroup2 cgroup2 sys/fs/cgroup &&
        mount -t devtmpfs devtmpfs dev &&
        mkdir dev/shm dev/pts &&
        ln -s /proc/self/fd dev/fd &&
        ln -s fd/0 dev/stdin && ln -s fd/1 dev/stdout && ln -s fd/2 dev/stderr &&
        mount -t tmpfs tmpfs dev/shm &&
        mount -t devpts devpts dev/pts &&
        mount -t tmpfs -o mode=755 tmpfs run &&
        mkdir -m 1777 run/tmp &&
        cp /job /bin/busybox run &&
        echo "$run_job" >run/run-job &&
        ip link set lo up &&
        hostname localhost
}

# The kernel patches its scheduler when the first CPU quota is set. Under QEMU, another CPU that is
# busy at that moment can run the old code and panic.
set_first_quota() {
    echo +cpu >sys/fs/cgroup/cgroup.subtree_control &&
        mkdir sys/fs/cgroup/quota && echo 100000 >sys/fs/cgroup/quota/cpu.max
}

mount_host && { [ ! -e /release ] || use_release; } && { [ ! -e /systemd ] || make_writable; } &&
    prepare || poweroff -f
if [ -e /systemd ]; then
    echo localhost >etc/hostname
    printf '[Service]\nExecStart=/bin/sh /run/run-job\nStandardOutput=tty\n' >etc/systemd/system/job.service
    exec switch_root /host /lib/systemd/systemd --unit=job.service --show-status=no
fi
[ ! -e /release ] || set_first_quota
# Unlike chroot, switch_root leaves user namespaces and mount propagation working.
exec switch_root /host /run/busybox sh /run/run-job
