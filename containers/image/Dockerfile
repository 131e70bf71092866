# Packages and users only. Configuration comes from ../host when a container
# starts, so changing it needs no rebuild.
ARG BASE
FROM $BASE
ARG CHECK_VALID_UNTIL=true
COPY install.sh /
RUN sh /install.sh && rm /install.sh
